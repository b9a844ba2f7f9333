"""The rules by which secrets are recognised and named. Other packages use them through `secrets`."""
