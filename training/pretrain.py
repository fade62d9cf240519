"""Train a Co-LMLM: accelerate launch training/pretrain.py --config training/recipes/tiny.yaml"""

from colmlm_hf.training.pretrain import main

if __name__ == "__main__":
    main()
