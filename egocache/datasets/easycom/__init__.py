"""The EasyCom dataset."""
