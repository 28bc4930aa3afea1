"""The steps of the GitHub Action. `action.yml` only wires them.

The first step runs on the machine's own Python, which on a Mac is 3.9. So `__main__` and `workflow`
keep to that version's standard library.
"""
