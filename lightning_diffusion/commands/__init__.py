"""The command line, with one file for each verb and the helpers that the verbs share."""
