"""Train Rel-LMLM's annotator: accelerate launch training/train_triple_annotator.py --config RECIPE"""

from colmlm_hf.training.triple_annotator import main

if __name__ == "__main__":
    main()
