"""The app's template, styles and scripts."""
