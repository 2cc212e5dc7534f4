from basicts_ext import Config

CFG = Config("AGCRN", "PEMS04")
