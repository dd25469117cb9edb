"""From an image file to the pixels that a network sees.

`files` lists a folder's images. `decode` reads one into a `picture`, with `tiff` for scientific
formats and `depth` for more than 8 bits. `views` resizes and crops it, and alone imports torch.
"""
