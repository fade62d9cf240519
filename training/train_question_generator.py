"""Train a question generator: accelerate launch training/train_question_generator.py --config RECIPE"""

from colmlm_hf.training.question_generator import main

if __name__ == "__main__":
    main()
