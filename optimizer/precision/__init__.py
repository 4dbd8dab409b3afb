"""`--precision`: bf16, fp16 and int8 layers, chosen and judged under an error budget."""
