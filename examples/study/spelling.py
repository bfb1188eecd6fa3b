from difflib import SequenceMatcher


def likeness(prompt, completion, prompt_ids, completion_ids, capital, **row):
    """1 for the capital's exact name, and less the further the spelling is from it."""
    return SequenceMatcher(None, completion.strip(), capital).ratio()
