/* A record in words, for the lines of weft flows and the table of weft ui. */
#pragma once

#include "lib/flow/record/flow.h"

#define FLOW_WORDS_SIZE 1024

/* "shop/web:80". A reply is turned round. With `numeric`, addresses are not named. */
void flow_words_end(char cell[FLOW_WORDS_SIZE], const struct flow *flow, bool client, bool numeric);

/* "TCP start, via svc/shop/web:80" */
void flow_words_detail(char cell[FLOW_WORDS_SIZE], const struct flow *flow, bool numeric);
