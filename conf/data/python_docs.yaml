# The bytes of the language reference that Python's help() shows. Needs no download.
_target_: jaxlayout.data.python_docs
length: 128  # Tokens in a row.
