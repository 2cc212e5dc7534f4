from basicts_ext import Config

CFG = Config("AnalogNet", "METR-LA", num_steps=1500)
