"""`gpuslice limit --self-test`. Children use the card, and this process, which has no library, judges them."""
