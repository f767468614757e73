"""`python -m partialout`."""

from partialout.cli import main

main()
