/* The part of kilolib's interface that kilobot.c uses, for the test harness. This is not kilolib. */
#ifndef HARNESS_KILOLIB_H
#define HARNESS_KILOLIB_H

#include <stdint.h>

#define TICKS_PER_SEC 31
#define RGB(red, green, blue) ((red) + 4 * (green) + 16 * (blue))

enum { NORMAL };

typedef struct {
    uint8_t data[9], type;
    uint16_t crc;
} message_t;

typedef struct {
    int16_t low_gain, high_gain;
} distance_measurement_t;

extern volatile uint32_t kilo_ticks;
extern uint16_t kilo_uid;
extern uint8_t kilo_straight_left, kilo_straight_right, kilo_turn_left, kilo_turn_right;
extern void (*kilo_message_rx)(message_t *, distance_measurement_t *);
extern message_t *(*kilo_message_tx)(void);

void kilo_init(void);
void kilo_start(void (*setup)(void), void (*loop)(void));
uint16_t message_crc(const message_t *message);
uint8_t estimate_distance(const distance_measurement_t *measurement);
int16_t get_ambientlight(void);
uint8_t rand_hard(void);
void spinup_motors(void);
void set_motors(uint8_t left, uint8_t right);
void set_color(uint8_t colour);

#endif
