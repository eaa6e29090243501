"""Limits on input, set well above real use. docs/configuration.md lists them."""

CONFIG_BYTES = 4 * 2**20
CONFIG_DEPTH = 32
TEXT_CHARACTERS = 10_000
TEXT_FILE_BYTES = 2**30
IMAGE_PIXELS = 128_000_000
TAR_MEMBER_BYTES = 256 * 2**20
SHARDS = 1_000_000
REPLY_BYTES = 16 * 2**20
