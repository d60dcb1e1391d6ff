"""The heads: PyTorch modules that turn a batch into logits. Each row of `FUSIONS` names one."""
