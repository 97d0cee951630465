#!/bin/sh
mpirun ./app
