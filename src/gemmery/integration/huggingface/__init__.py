"""What knows the files and classes of Hugging Face's libraries."""
