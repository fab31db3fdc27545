"""What a user runs: flags, wiring, and whatever depends on where the program runs."""

from program import support

support.check()
