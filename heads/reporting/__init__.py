"""LoadedRun runs turned into what people read: terminal text, tables, figures and the HTML report."""
