"""The weight formats. Each has a module here that defines FORMAT, and a .cl file of the same name with its reader.

Adding those two files adds a format: CONTRIBUTING.md has the recipe.
"""
