"""Learn tasks from folders of images, and keep them in a model folder."""
