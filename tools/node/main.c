/* weft for Linux: the portable commands of tools/cli, and those that act on a node. */
#include "tools/cli/commands/commands.h"
#include "tools/node/capture.h"
#include "tools/node/doctor/doctor.h"

extern const struct command idle_command, prepare_command, probe_connect_command,
	probe_serve_command, relay_command, keep_plugin_command, serve_health_command,
	started_command, supervise_command, uninstall_command;

int main(int argc, char **argv)
{
	struct command capture = capture_command, doctor = doctor_command;
	const struct command *commands[] = {
		PORTABLE_COMMANDS,
		&capture,
		&doctor,
		&idle_command,
		&prepare_command,
		&probe_connect_command,
		&probe_serve_command,
		&relay_command,
		&serve_health_command,
		&keep_plugin_command,
		&started_command,
		&supervise_command,
		&uninstall_command,
		NULL,
	};

	capture.run = capture_run;
	doctor.run = doctor_run;
	return cli_main(argc, argv, commands);
}
