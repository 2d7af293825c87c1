"""Does this draft help on this machine?"""
