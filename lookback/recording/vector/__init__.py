"""Recording a Gymnasium vector env. Start at `recorder`."""
