# Like Grid'5000's "-t night", without its roll-over: run between 19:00 and 09:00, tonight.
if (grep(/^night$/, @{$type_list})) {
    my @day = localtime(time - 5 * 3600);
    my $from = POSIX::strftime("%F %T", 0, 0, 19, @day[3, 4, 5]);
    my $to = POSIX::strftime("%F %T", 0, 0, 9, $day[3] + 1, @day[4, 5]);
    @{$type_list} = ((grep { $_ ne "night" } @{$type_list}), "postpone=$from", "deadline=$to");
}
