"""From files and tables to X and y. It prints nothing, and loads neither argparse nor torch."""
