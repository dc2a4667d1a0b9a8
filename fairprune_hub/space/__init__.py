"""The Gradio app: it collects input, calls the pipeline and displays."""
