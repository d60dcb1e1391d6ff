"""LoRA on the backbone, from a frozen run to a tuned one."""
