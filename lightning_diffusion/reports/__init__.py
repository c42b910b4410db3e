"""Tables, figures and pages about several runs. Nothing here imports torch."""
