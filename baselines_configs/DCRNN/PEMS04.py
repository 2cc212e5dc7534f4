from basicts_ext import Config

CFG = Config("DCRNN", "PEMS04")
