"""The starter's training corpus, made from the seed corpus, SQuAD, invented documents and web text."""
