# As on Grid'5000, a request for slash_22 is one for resources of the type "subnet".
foreach my $mold (@{$ref_resource_list}) {
    foreach my $part (@{$mold->[0]}) {
        $part->{property} = "type = 'subnet'" if $part->{resources}->[0]->{resource} eq "slash_22";
    }
}
