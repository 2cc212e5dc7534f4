from basicts_ext import Config

CFG = Config("AnalogNet", "PEMS08", num_steps=1500)
