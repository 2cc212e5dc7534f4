"""The baselines that the papers of STOT and MS-STDT compare against."""
