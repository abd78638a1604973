"""Hessians over samples of rows, their factors, and when to build new ones."""
