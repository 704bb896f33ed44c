/*
 * A credential plugin that needs no shell: it prints the file that $CREDENTIAL names. It writes its
 * arguments and two of its variables, each ended by a NUL, to the file `asked`.
 */
#include <stdio.h>
#include <stdlib.h>

int main(int argc, char **argv)
{
	FILE *credential = fopen(getenv("CREDENTIAL"), "rb");
	FILE *asked = fopen("asked", "wb");

	if (!credential || !asked) {
		fputs("please sign in\n", stderr);
		return 3;
	}
	for (int i = 1; i < argc; i++)
		fprintf(asked, "%s%c", argv[i], 0);
	fprintf(asked, "%s%c%s%c", getenv("INHERITED"), 0, getenv("KUBERNETES_EXEC_INFO"), 0);
	for (int c; (c = getc(credential)) != EOF;)
		putchar(c);
	return 0;
}
