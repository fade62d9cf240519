"""Make the corpus of training/recipes/starter.yaml: python training/make_starter_corpus.py --help"""

from colmlm_hf.training.starter_data.build import main

if __name__ == "__main__":
    main()
