"""`--precision`: layers in narrower number formats, chosen and judged under an error budget."""
