from basicts_ext import Config

CFG = Config("STDMAE", "PEMS03")
