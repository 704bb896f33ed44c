/* weft without the commands that need Linux. tools/node/main.c is the program that nodes get. */
#include "tools/cli/commands/commands.h"

int main(int argc, char **argv)
{
	const struct command *commands[] = { PORTABLE_COMMANDS, &capture_command, &doctor_command,
					     NULL };

	return cli_main(argc, argv, commands);
}
