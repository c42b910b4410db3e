"""What each family of diffusers models needs in order to be trained."""
