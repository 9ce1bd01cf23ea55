"""The public calls, one short file each, with the opening of sources and the writing of results that they share."""
