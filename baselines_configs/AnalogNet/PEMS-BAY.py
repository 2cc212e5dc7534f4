from basicts_ext import Config

CFG = Config("AnalogNet", "PEMS-BAY", num_steps=1500)
