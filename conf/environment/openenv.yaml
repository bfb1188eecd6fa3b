# An OpenEnv server: add environment.url=http://HOST:PORT.
name: openenv
