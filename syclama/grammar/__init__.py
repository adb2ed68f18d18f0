"""Builds grammars for constrained decoding, in llguidance's Lark notation.

Every JSON schema takes one route, whichever syntax the model writes it in: `normalize` brings it to one draft,
`Schema` splits it into alternatives, `compiler` turns those into a grammar, and `validation` checks the result.
"""
