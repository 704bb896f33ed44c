/* libevent includes this for feature test macros, which the command line gives instead. */
