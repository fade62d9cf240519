"""Publish the starter and all that belongs to it: python hub_cards/publish_family.py NAMESPACE"""

from colmlm_hf.family import main

if __name__ == "__main__":
    main()
