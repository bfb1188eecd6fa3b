# The model may call functions, and the reward grades its last reply: add environment.tools=[python,FILE.py:NAME].
name: tools
grade_last_reply: true
