# Points for defining, parsing, passing tests and working together: up to 4 for a team, 2.1 for one agent.
name: code_levels
# Room for three tests to time out.
deadline: 45
