/* Binds to symbol versions that every glibc from 2.28 on has. Version 2.34 moved these into libc under a
 * new default version, which an older image's loader would refuse. Included ahead of every source file. */
#pragma once

#define OLDEST(symbol) __asm__(".symver " #symbol "," #symbol "@GLIBC_2.2.5")

OLDEST(dladdr);
OLDEST(dlerror);
__asm__(".symver dlinfo,dlinfo@GLIBC_2.3.3");
OLDEST(dlvsym);
OLDEST(pthread_create);
OLDEST(pthread_key_create);
OLDEST(pthread_mutex_trylock);
OLDEST(pthread_once);
OLDEST(pthread_setspecific);
OLDEST(pthread_sigmask);
OLDEST(sem_init);
OLDEST(sem_post);
OLDEST(sem_timedwait);
OLDEST(sem_wait);
