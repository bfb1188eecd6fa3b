"""The unit after a number. It may be absent on either side, but two units must agree."""

import re
from collections import Counter

from rlx.rewards.maths.latex import TEXT, plain, tidy
from rlx.rewards.maths.words import is_word

# Each unit's symbol, and how its names begin.
_METRIC = {
    **{"m": "met(?:er|re)", "g": "gram", "s": "sec(?:ond)?", "L": "lit(?:er|re)", "mol": "mole"},
    **{"N": "newton", "J": "joule", "W": "watt", "V": "volt", "A": "amp(?:ere)?", "Ω": "ohm", "Hz": "hertz"},
    **{"Pa": "pascal", "K": "kelvin", "C": "coulomb", "F": "farad", "T": "tesla", "H": "henry"},
    **{"eV": "electronvolt", "cal": "calorie", "Wh": "watthour"},
}
_OTHERS = {
    **{"h": "h(?:ou)?r", "min": "min(?:ute)?", "day": "day", "yr": "y(?:ea)?r", "rad": "radian"},
    **{"in": "inch(?:es)?", "ft": "f(?:ee|oo)t", "yd": "yard", "mi": "mile", "lb": "pound", "oz": "ounce"},
    **{"gal": "gallon", "atm": "atmosphere", "°C": "celsius", "°F": "fahrenheit", "dB": "decibel"},
}
_PREFIXES = {"k": "kilo", "c": "centi", "m": "milli", "µ": "micro", "n": "nano", "M": "mega", "G": "giga"}
_NAMES = (
    _METRIC
    | _OTHERS
    | {short + symbol: long + name for short, long in _PREFIXES.items() for symbol, name in _METRIC.items()}
)
_COMPOUNDS = {"mph": "mi/h", "kph": "km/h", "kmph": "km/h", "ml": "mL", "l": "L", "Nm": "N m", "cc": "cm^3"}
_WORDS = {"usd": "dollar", "person": "people"}

# Bare, these are units after a space. Others, such as `mL` or `kT`, may well be products.
_BARE = r"[ckm]m|[km]g|ft|yd|oz|lbs?|hrs?|min|sec|mph|kph|m[lL]|mol|rad|atm|gal|[kMG]?(?:Hz|Pa|eV)|k[JWN]|kWh"
_POWER = r"(?: ?\^ ?(?:-?\d|\{ ?-?\d ?\}))?"
_WRITTEN = rf"{TEXT}\{{(?:[a-zA-Z ./()'-]|\^-?\d|\^\{{-?\d\}}|\\(?:cdot|mu|Omega|circ)|\^)+\}}"
_SYMBOL = r"(?:[kMm] ?)?\\Omega|\\mu ?[mgsFCAVHL]\b|\^\\circ ?[CF]\b"
_SURE = rf"(?:(?:\\mu ?|\^\\circ ?)?{_WRITTEN}|{_SYMBOL}){_POWER}"
_LETTER = rf"[mgshLNJWVAKC]\b{_POWER}"
_FIRST = (
    rf" ?{_SURE}|(?<=[\d}}]) (?:(?:{_BARE}|sq\.?|[a-zA-Z]{{4,}})\b{_POWER}|N ?(?:\\cdot )?m\b)"
    rf"|(?<=\d)(?:cm|km|kg)\b{_POWER}|(?<=[\d}}]) ?(?:m ?/ ?s\b|m s(?=\^)|[gNJ] ?/ ?(?:{_BARE})\b){_POWER}"
    rf"|(?<=\d) [NJWV] ?/ ?{_LETTER}| ?\\frac ?\{{{_SURE}\}} ?\{{{_SURE}\}}"
)
_NEXT = rf" ?(?:/|\\cdot)? ?{_SURE}|(?: ?/ ?| ?\\cdot | )[a-zA-Z]+\b{_POWER}"
_UNIT = re.compile(rf"(?<=[\w}})])(?:{_FIRST})(?:{_NEXT})*+$")
_BRACKETED = re.compile(r"(?<=[\w}])( ?)[(\[] ?([^()\[\]]+?) ?[)\]]$")
# Words that multiply the number before them.
_SCALE = (
    r"half|halves|(?:third|quarter|(?:four|fif|six|seven|eigh|nin|ten|eleven|twelf|\w+teen|\w+tie)th"
    r"|(?:hundred|thousand|[a-z]+illion)(?:th)?|ten|dozen|lakh|crore)s?"
)
_NOT_UNITS = re.compile(
    rf"\b(?:{_SCALE}|grand|gross|[bm]l?n|mil|mille|or|and|is|not|maybe|wrong|i|e|pi|[xyz]|[ap]\.?m"
    r"|squared|cubed|doubled|tripled|halved|factorial|plus|minus|negative|divided|sin|cos|tan|log|sqrt"
    r"|at (?:least|most)|(?:times|over|point|root|to|below) (?:[a-z]|zero|one|two|three|four|five|six|seven"
    r"|eight|nine)|repeating|recurring)\b"
    # Variables: a lone letter that is no unit's symbol, or a usual product.
    r"|^\W*(?-i:[abfjknqr]|abc?|bc|[abc]?[xyz]+|pq)\W*$",
    re.I,
)
# Letters that are a scale, unless the task speaks of what they measure.
_SCALE_LETTERS = {
    "K": ("thousand", "kelvin|temperature|therm|heat|celsius"),
    "M": ("million", "mol|concentration"),
    "B": ("billion", "byte"),
}
# Signs that are units, and the units that they cannot be.
_SIGNS = {
    r"\^\\circ$": r"\brad",
    r"^-?\\\$": r"\b(?:cent|euro|pence|pound)s?\b",
    r"%$": r"^(?!.*cent)",
    r"\d'+$": r"\bdegree",
}


def split_unit(latex: str) -> tuple[str, str]:
    """The value, and its unit or ""."""
    found = _BRACKETED.search(latex)
    if not (found and _is_unit(found[2], is_apart=bool(found[1]))):
        found = _UNIT.search(latex)
    if not found or not re.search(r"\d|\\pi", latex[: found.start()]):
        return latex, ""
    # "Metres per second squared" is a unit, and "5 squared" is not.
    words = re.sub(r"(?<=[a-z]{2}) (?:squared|cubed)", "", plain(found[0]))
    return (latex, "") if _NOT_UNITS.search(words) else (latex[: found.start()].strip(), found[0])


def mark_unit(latex: str, question: str) -> str:
    """Bare letters after a number are variables, unless they are typeset as a unit or the question has it."""
    found = re.search(r"(?<=[\d}])(\\[ ,;]|~| ) ?([a-zA-Z]{1,3})(\^\{?\d\}?|[²³])?\$?$", latex)
    if not found or (symbol := found[2]) not in _NAMES or not re.search(r"\d", latex[: found.start()]):
        return latex
    formulas = " ".join(re.findall(r"\$[^$]+\$|\\\(.*?\\\)", question))
    is_variable = re.search(rf"(?<![a-zA-Z]){symbol}\b", re.sub(rf"{TEXT}\{{[^{{}}]*\}}", "", formulas))
    is_mentioned = re.search(rf"(?i:\b{_NAMES[symbol]}s?\b)|(?:\d|\bin) {symbol}\b", plain(question))
    if is_variable or (found[1] == " " and not is_mentioned):
        return latex
    return rf"{latex[: found.start()]} \text{{{symbol}}}{found[3] or ''}"


def read_scale(latex: str, task: str) -> str:
    """`5 K` is 5 thousand, and `5 halves` is 5 only if the `task` counts in halves."""
    found = re.fullmatch(rf"(.*?[\d}}]) ?(?:{TEXT}\{{)? ?\(?([a-zA-Z]+)\)? ?\}}?", tidy(latex))
    if not found:
        return latex
    number, word = found.groups()
    if re.fullmatch(_SCALE, word):
        is_asked = re.search(rf"(?i)\b(?:how many(?: more)?|number of|in) {word}s?\b(?!-)", task)
        return number if is_asked else latex
    if word in _SCALE_LETTERS and re.search(TEXT, latex):
        scale, subject = _SCALE_LETTERS[word]
        is_unit = re.search(rf"(?i:{subject})|(?:\d|\bin) {word}\b", plain(tidy(task)))
        return latex if is_unit else rf"{number} \text{{ {scale}}}"
    return latex


def units_differ(one: str, other: str) -> bool:
    """Of two whole answers."""
    ours, theirs = split_unit(one)[1], split_unit(other)[1]
    if ours and theirs:
        return not _units_agree(ours, theirs)
    if len({sign for sign in _SIGNS for side in (one, other) if re.search(sign, side)}) > 1:
        return True
    bare, unit = (other, ours) if ours else (one, theirs)
    return bool(unit) and any(
        re.search(sign, bare) and re.search(excluded, plain(unit)) for sign, excluded in _SIGNS.items()
    )


def _units_agree(one: str, other: str) -> bool:
    """Tells "mm" from "m" and "left" from "right", yet lets "ft" be "feet" and "candy" be "candies"."""
    (our_powers, ours), (their_powers, theirs) = _read(one), _read(other)
    if our_powers and their_powers:
        if our_powers != their_powers:
            return False
        ours, theirs = ([stem for stem in stems if not stem.endswith(" ")] for stems in (ours, theirs))
    # One may say more than the other, but "red balls" are no "blue balls".
    return any(
        all(any(a.startswith(b) or b.startswith(a) for b in more) for a in fewer)
        for fewer, more in ((ours, theirs), (theirs, ours))
    )


def _is_unit(content: str, *, is_apart: bool) -> bool:
    """Of what brackets hold after a number."""
    if re.fullmatch(rf"(?:{_SURE}|[/ ]|\\cdot)++|\\\$", content):
        return True
    if not re.fullmatch(rf"(?:[a-zA-Z]++(?:-[a-z]{{3,}}|\d)?{_POWER}|[/ .']|\\cdot)++", content):
        return False
    runs = re.findall(r"(?<!\\)\b[a-zA-Z]+", content)
    return any(map(is_word, runs)) or (is_apart and all(run in _COMPOUNDS or _symbol(run) for run in runs))


def _read(unit: str) -> tuple[dict[str, int], list[str]]:
    """The power of each unit that we know, and the stems of all its words."""
    text = plain(re.sub(r"\\frac ?(.*?)\} ?\{", r"\1}/{", unit))
    for pattern, replacement in (
        (r"\\cdot", " "),
        (r"\\mu ?", "µ"),
        (r"(?:\b([kMm]) ?)?\\Omega", r"\1Ω"),
        (r"(?:\^ ?\\circ|degrees?) ?(?=[CF]\b)", "°"),
        (r"\w+", lambda word: _COMPOUNDS.get(word[0], word[0])),
    ):
        text = re.sub(pattern, replacement, text)
    powers, stems, sign, factor, last = Counter[str](), [], 1, 1, None
    for word, power in re.findall(r"(/|°?[^\W\d_]+) ?\^? ?(-?\d)?", text):
        if word in ("/", "per"):
            sign = -1
        elif word in ("sq", "square", "cubic", "cu"):
            factor = 2 if word[0] == "s" else 3
        elif word in ("squared", "cubed") and last:
            powers[last] *= 2 if word[0] == "s" else 3
        else:
            if last := _symbol(word):
                powers[last] += sign * factor * int(power or 1)
            stem = re.sub(r"(?<=.)(?:y|ies|s)$", "", word.lower())
            stems.append(f"{last} " if last else _WORDS.get(stem, stem))
            factor = 1
    return dict(powers), stems


def _symbol(word: str) -> str | None:
    if word in _NAMES:
        return word
    lower = word.lower()
    named = (symbol for symbol, name in _NAMES.items() if re.fullmatch(f"(?:{name})s?", lower))
    return next(named, None) or next(
        (each for each in (lower, lower[:-1]) if each in _OTHERS and each != "h"), None
    )
