"""Train a span annotator: accelerate launch training/train_span_annotator.py --config RECIPE"""

from colmlm_hf.training.span_annotator import main

if __name__ == "__main__":
    main()
