"""Recipes: shipped rules between Hugging Face's names and another library's."""
